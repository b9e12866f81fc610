# STUDY=name docker compose -f site.yaml up
# The ledger is in /var/lib/fedassay on the host, where removing a container cannot reset it.
name: fedassay-site
services:
  site:
    extends: { file: common.yaml, service: role }
    command:
      - node
      - /etc/fedassay/${STUDY:?name the study}/study.toml
      - --config=/etc/fedassay/node.toml
      - --out=/var/lib/fedassay/${STUDY}
    volumes:
      - /srv/records:/srv/records:ro
      - /var/lib/fedassay:/var/lib/fedassay
