"""Logs to calls to tokens labelled by region, split by task."""
