# STUDY=name docker compose -f dealer.yaml up
name: fedassay-dealer
services:
  dealer:
    extends: { file: common.yaml, service: role }
    command:
      - dealer
      - /etc/fedassay/${STUDY:?name the study}/study.toml
      - --key=/etc/fedassay/key.pem
      - --listen=0.0.0.0:7445
    ports: ["7445:7445"]
