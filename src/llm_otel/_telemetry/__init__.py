"""From request records to OpenTelemetry spans and metrics, and where those go."""
