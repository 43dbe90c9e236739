#!/bin/sh
# Makes the token and the password that compose.yaml needs. It keeps any that exist.
set -eu
cd "$(dirname "$0")"

random() { od -An -vN32 -tx1 /dev/urandom | tr -d ' \n'; }

# Compose mounts a secret with the host's owner and mode, so the containers' users read these through their group.
# The folder keeps out the rest of that group.
umask 027
[ -d secrets ] || mkdir -m 700 secrets
[ -s secrets/tokens ] || echo "default $(random)" >secrets/tokens
[ -s secrets/grafana-password ] || random >secrets/grafana-password
grep -qs '^SECRETS_GID=' .env || printf '\nSECRETS_GID=%s\n' "$(ls -n secrets/tokens | awk '{print $4}')" >>.env
echo "The token and Grafana's password are in $PWD/secrets"
