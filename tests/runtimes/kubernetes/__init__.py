"""What is particular to Kubernetes, on a real cluster that has the chart installed."""
