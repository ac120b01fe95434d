"""The only package that knows model families: load, locate, prove, rewrite and cut."""
