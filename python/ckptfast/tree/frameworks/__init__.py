"""Support for the objects of other frameworks: DeepSpeed, FSDP1, ZeRO and data loaders."""
