# What every role shares. /etc/fedassay holds its key, the study and its configuration, and must be
# readable by user 10001.
services:
  role:
    image: fedassay
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    init: true
    read_only: true
    tmpfs: [/tmp]
    shm_size: 1gb
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: on-failure:3
    volumes:
      - /etc/fedassay:/etc/fedassay:ro
