"""Trains a cut model, the *student*, towards the intact one, the *teacher*. No labels are used."""
