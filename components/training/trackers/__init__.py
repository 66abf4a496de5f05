"""Report a training's points to the metrics log and to the trackers of `report_to`."""
