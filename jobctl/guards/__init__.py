"""Worker plug-ins that park a job which cannot be routed or decoded."""
