"""The cloud side: gateway, history, diagnosis and mitigation, on Ray."""
