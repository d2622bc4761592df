"""Dividing what a GPU draws between idling, containers and the unexplained rest. See docs/energy.md."""
