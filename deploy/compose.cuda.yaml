# On top of compose.yaml: every NVIDIA GPU of the host.
services:
  convserve:
    image: convserve:cuda
    build:
      args:
        ACCELERATOR: cuda
    environment:
      # Not auto, which would fall back to the CPU.
      CONVSERVE_ENGINE: cudnn
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }
