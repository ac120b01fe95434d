"""Observes and temporarily changes what any module does. Nothing here knows about heads."""
