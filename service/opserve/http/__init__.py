"""HTTP: routes, access rules and limits. The one place that knows status codes."""
