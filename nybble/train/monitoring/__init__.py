"""What a run reports: metrics, dashboards, progress and profiles."""
