"""The protocol of agents, clients and the gateway. It imports no other Fogward package."""
