"""What the policy talks to."""
