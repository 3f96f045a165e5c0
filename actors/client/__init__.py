"""The ingress's side: sends requests to engines, and resumes them after a fault."""
