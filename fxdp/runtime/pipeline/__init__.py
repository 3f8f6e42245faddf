"""What an emitted pipeline calls: its parts, and the handing over of results from the middle of a stage."""
