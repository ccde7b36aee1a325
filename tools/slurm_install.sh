#!/bin/sh
# Installs Debian's Slurm for tools/slurm_cluster.py, if it is missing, without starting or enabling its services.
set -eu
PATH=$PATH:/usr/sbin
missing= services=
for pair in munged:munge slurmctld:slurmctld slurmd:slurmd; do
    command -v "${pair%:*}" >/dev/null || services="$services ${pair#*:}"
done
command -v sbatch >/dev/null || missing=slurm-client
[ -n "$missing$services" ] || exit 0
[ "$(id -u)" = 0 ] || exec sudo "$0"

# Packages ask this program whether they may start a service, and 101 means no.
policy=/usr/sbin/policy-rc.d
if [ ! -e $policy ]; then
    trap 'rm -f $policy' EXIT
    printf '#!/bin/sh\nexit 101\n' >$policy
    chmod +x $policy
fi
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $missing $services
for service in $services; do
    DPKG_MAINTSCRIPT_PACKAGE=$service deb-systemd-helper disable "$service.service"
    [ ! -e "/etc/init.d/$service" ] || update-rc.d "$service" disable
done
