"""GPUPipeline: services that take turns on one VRAM budget, by phase and priority."""
