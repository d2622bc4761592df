"""Acting on what agents find: an Event for each finding, and an eviction where a project asks for one."""
