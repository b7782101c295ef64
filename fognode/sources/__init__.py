"""Ingests a machine's windows from a watched directory, MQTT or OPC UA."""
