"""The fog agent, and the wire protocol that it shares with the gateway."""
