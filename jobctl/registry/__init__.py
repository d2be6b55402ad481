"""What an application says about its payloads, and verdicts from that."""
