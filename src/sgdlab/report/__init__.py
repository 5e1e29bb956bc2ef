"""Tables and figures. Nothing here trains."""
