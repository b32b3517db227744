"""The daemon: one worker a device, each leasing jobs from the service and reporting through a spool."""
