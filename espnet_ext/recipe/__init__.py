"""Typed config, the plan of artifacts, stage workers, reports and packing."""
