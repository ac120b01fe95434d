"""Which head does which job: probe data, attention pattern scores and roles."""
