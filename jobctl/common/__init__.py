"""Small tools that know nothing of any store or command."""
