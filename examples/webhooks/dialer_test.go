package main

import (
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCheckAddressRejectsNonPublicAddresses(t *testing.T) {
	for _, ip := range []string{
		"0.0.0.0", "0.1.2.3", "10.255.255.255", "100.64.0.0", "100.127.255.255", "127.0.0.1", "127.8.9.10",
		"169.254.0.1", "172.16.0.0", "172.31.255.255", "192.0.0.1", "192.0.2.1", "192.88.99.1", "192.168.1.1",
		"198.19.255.255", "198.51.100.1", "203.0.113.1", "224.0.0.1", "240.0.0.1", "255.255.255.255",
		"::", "::1", "fe80::1", "fe80::1%eth0", "fec0::1", "fc00::1", "fd12::1", "ff02::1",
		"2001::1", "2001:db8::1", "2001:db8::1%eth0", "3fff::1",
		// IPv6 addresses that embed a private IPv4 address.
		"::ffff:127.0.0.1", "::10.0.0.1", "64:ff9b::10.0.0.1", "64:ff9b:1::10.0.0.1", "2002:a00:1::1",
	} {
		assert.ErrorIs(t, checkAddress(net.JoinHostPort(ip, "443"), nil), errAddressNotPublic, ip)
	}
}

func TestCheckAddressAcceptsPublicAddresses(t *testing.T) {
	for _, ip := range []string{
		"9.255.255.255", "11.0.0.0", "100.63.255.255", "100.128.0.0", "172.15.255.255", "172.32.0.0", "223.255.255.255",
		"2001:200::1", "2a00::1", "::ffff:11.0.0.1", "64:ff9b::11.0.0.1",
	} {
		assert.NoError(t, checkAddress(net.JoinHostPort(ip, "443"), nil), ip)
	}
}

func TestCheckAddressRejectsUnresolvedHost(t *testing.T) {
	assert.Error(t, checkAddress("customer.example:443", nil))
}

func TestAllowedNetworksAreTheOnlyExceptions(t *testing.T) {
	var allowed networkList
	require.NoError(t, allowed.addCIDR(" 10.1.0.0/16 "))
	require.NoError(t, allowed.addCIDR("FD00::/64"))
	require.ErrorContains(t, allowed.addCIDR("10.2.0.1"), "CIDR notation")

	require.NoError(t, checkAddress("10.1.2.3:80", allowed))
	require.NoError(t, checkAddress("[fd00::1]:80", allowed))
	require.ErrorIs(t, checkAddress("10.2.0.1:80", allowed), errAddressNotPublic)
	require.ErrorIs(t, checkAddress("127.0.0.1:80", allowed), errAddressNotPublic)
}

// The dial function fails before it connects to the test's listener.
func TestGuardedTransportChecksResolvedAddress(t *testing.T) {
	listener, err := net.Listen("tcp4", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	_, port, err := net.SplitHostPort(listener.Addr().String())
	require.NoError(t, err)
	transport := newGuardedTransport(nil)

	_, err = transport.DialContext(t.Context(), "tcp4", "localhost:"+port)

	require.ErrorIs(t, err, errAddressNotPublic)
	assert.Nil(t, transport.Proxy)
}
