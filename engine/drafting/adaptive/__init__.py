"""The adaptive depth: estimates of acceptance and cost, and the policy that uses them."""
