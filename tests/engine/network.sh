# shellcheck shell=bash
# A stand-in LAN and internet: one more network namespace, `far`, which routes nowhere.
#
#   192.168.77.2, 203.0.113.2  the engine's host, on a private and a public-looking subnet
#   192.168.77.1, 203.0.113.1  its router and neighbour on those
#   198.51.100.7               the internet
#   10.9.8.7                   a private address behind the router
#   169.254.77.7               a link-local address
#
# All but the first two serve /hello and /big on port 8080. The internet also has an S3 server on
# port 9000, and a model hub on 9001 with its CDN on 9002.

# Not `ip netns exec`, which hides the cgroups.
in_far() {
  nsenter --net=/run/netns/far "$@"
}

make_network() {
  ip -batch - <<END
netns add far
link set lo up
link add uplink type veth peer name downlink netns far
address add 192.168.77.2/24 dev uplink
address add 203.0.113.2/24 dev uplink
link set uplink up
route add default via 192.168.77.1
END
  in_far ip -batch - <<END
link set lo up
address add 192.168.77.1/24 dev downlink
address add 203.0.113.1/24 dev downlink
address add 198.51.100.7/32 dev lo
address add 10.9.8.7/32 dev lo
address add 169.254.77.7/32 dev lo
link set downlink up
END
  # Nothing listens there, so a look-up fails at once instead of timing out.
  rm -f /etc/resolv.conf
  echo "nameserver 198.51.100.7" >/etc/resolv.conf
}
