# STUDY=name docker compose -f validator.yaml up
# The ledger is in /var/lib/fedassay on the host, where removing a container cannot reset it.
name: fedassay-validator
services:
  validator:
    extends: { file: common.yaml, service: role }
    command:
      - node
      - /etc/fedassay/${STUDY:?name the study}/study.toml
      - --config=/etc/fedassay/node.toml
      - --out=/var/lib/fedassay/${STUDY}
    volumes:
      - /srv/records:/srv/records:ro
      - /var/lib/fedassay:/var/lib/fedassay
    ports: ["7444:7444"]
