"""Each weight format's steps of the GPU's matmul kernel."""
