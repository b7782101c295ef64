"""Sends notifications of alarms, incidents, failed rollouts and outages, by webhook and MQTT."""
