"""The training code that travels inside the components. It needs torch and safetensors only."""
