# On top of compose.yaml: every AMD GPU of the host.
services:
  convserve:
    image: convserve:rocm
    build:
      args:
        ACCELERATOR: rocm
        BASE: ${ROCM_BASE:-rocm/dev-ubuntu-24.04:7.2-complete}
    environment:
      # Not auto, which would fall back to the CPU.
      CONVSERVE_ENGINE: miopen
    devices: [/dev/kfd, /dev/dri]
    group_add: ["${RENDER_GID:?give the number of the group that owns /dev/kfd}"]
