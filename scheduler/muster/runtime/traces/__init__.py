"""One trace per scheduling cycle: kept in memory for `muster trace`, and exported over OTLP.

Nothing is imported here, so that the CLI can read `record` without loading OpenTelemetry.
"""
