from headgauge.cli import main

main()
