"""Failures that are the node's, and say nothing about any instance."""

from ..kernels.errors import TilepickError


class NodeFault(TilepickError):
    """The device fails with known-good kernels too. Give the job back and set the device aside."""


class DeviceBusy(TilepickError):
    """Someone else is using the device, or it is throttled. Give the job back and try later."""


class NotInstalled(TilepickError):
    """Nothing on this node can run the problem. Another node's bundles or providers may."""


class NotEnoughMemory(TilepickError):
    """The problem and its checks do not fit the device's free memory."""


class Stopped(Exception):
    """The caller asked for the work to end."""
