# STUDY=name docker compose -f coordinator.yaml up
# The SuperLink stays on the container's own loopback. Never use the host's network here.
name: fedassay-coordinator
services:
  coordinator:
    extends: { file: common.yaml, service: role }
    command:
      - coordinator
      - /etc/fedassay/${STUDY:?name the study}/study.toml
      - --key=/etc/fedassay/key.pem
      - --out=/var/lib/fedassay/${STUDY}
      - --listen=0.0.0.0:7443
    volumes:
      - /var/lib/fedassay:/var/lib/fedassay
    ports: ["7443:7443"]
