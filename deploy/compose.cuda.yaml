# Two GPUs, one for each worker: docker compose -f compose.yaml -f compose.cuda.yaml up --build
services:
  router:
    image: &image warmturn:0.1.0-cuda
    build: {dockerfile: deploy/Dockerfile.cuda}

  prefill:
    image: *image
    environment: {WARMTURN_DEVICE: cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

  decode:
    image: *image
    environment: {WARMTURN_DEVICE: cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]
