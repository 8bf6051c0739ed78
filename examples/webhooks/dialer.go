package main

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"time"
)

var errAddressNotPublic = errors.New("address is not public, and -allow-network does not include it")

var (
	// publicIPv6 is the global unicast range. Loopback, link-local, unique local and multicast
	// addresses are outside it.
	publicIPv6 = netip.MustParsePrefix("2000::/3")

	// nat64 addresses are translated to the IPv4 address in their last four bytes.
	nat64 = netip.MustParsePrefix("64:ff9b::/96")

	reservedNetworks = networkList{
		netip.MustParsePrefix("0.0.0.0/8"),       // "this network"; 0.0.0.0 connects to the local host
		netip.MustParsePrefix("10.0.0.0/8"),      // private
		netip.MustParsePrefix("100.64.0.0/10"),   // carrier-grade NAT
		netip.MustParsePrefix("127.0.0.0/8"),     // loopback
		netip.MustParsePrefix("169.254.0.0/16"),  // link-local, including cloud metadata services
		netip.MustParsePrefix("172.16.0.0/12"),   // private
		netip.MustParsePrefix("192.0.0.0/24"),    // IETF protocol assignments
		netip.MustParsePrefix("192.0.2.0/24"),    // documentation
		netip.MustParsePrefix("192.88.99.0/24"),  // 6to4 relays
		netip.MustParsePrefix("192.168.0.0/16"),  // private
		netip.MustParsePrefix("198.18.0.0/15"),   // benchmarking
		netip.MustParsePrefix("198.51.100.0/24"), // documentation
		netip.MustParsePrefix("203.0.113.0/24"),  // documentation
		netip.MustParsePrefix("224.0.0.0/3"),     // multicast, reserved and broadcast
		netip.MustParsePrefix("2001::/23"),       // IETF protocol assignments, including Teredo
		netip.MustParsePrefix("2001:db8::/32"),   // documentation
		netip.MustParsePrefix("2002::/16"),       // 6to4, which embeds any IPv4 address
		netip.MustParsePrefix("3fff::/20"),       // documentation
	}
)

// newGuardedTransport returns a transport that connects only to public addresses and to
// allowedNetworks, which prevents server-side request forgery through a customer's URL.
func newGuardedTransport(allowedNetworks networkList) *http.Transport {
	dialer := &net.Dialer{
		// Control runs before each connect, after DNS resolution, so DNS rebinding cannot bypass it.
		Control: func(_, address string, _ syscall.RawConn) error { return checkAddress(address, allowedNetworks) },
		Timeout: 10 * time.Second,
	}
	return &http.Transport{
		Proxy:               nil, // with a proxy, Control would check the proxy's address
		DialContext:         dialer.DialContext,
		ForceAttemptHTTP2:   true,
		TLSHandshakeTimeout: 10 * time.Second,
		IdleConnTimeout:     90 * time.Second,
		MaxIdleConns:        1000,
		MaxIdleConnsPerHost: 16,
	}
}

// checkAddress returns an error unless address, an IP address and port, is public or in
// allowedNetworks.
func checkAddress(address string, allowedNetworks networkList) error {
	addrPort, err := netip.ParseAddrPort(address)
	if err != nil {
		return err
	}
	ip := addrPort.Addr().WithZone("").Unmap() // Prefix.Contains is false for zoned and IPv4-mapped addresses
	if nat64.Contains(ip) {
		ip = netip.AddrFrom4([4]byte(ip.AsSlice()[12:]))
	}
	isPublic := (ip.Is4() || publicIPv6.Contains(ip)) && !reservedNetworks.contains(ip)
	if !isPublic && !allowedNetworks.contains(ip) {
		return fmt.Errorf("%s: %w", ip, errAddressNotPublic)
	}
	return nil
}

type networkList []netip.Prefix

func (l networkList) contains(ip netip.Addr) bool {
	return slices.ContainsFunc(l, func(network netip.Prefix) bool { return network.Contains(ip) })
}

// addCIDR appends a network in CIDR notation, such as 127.0.0.0/8.
func (l *networkList) addCIDR(cidr string) error {
	network, err := netip.ParsePrefix(strings.TrimSpace(cidr))
	if err != nil {
		return fmt.Errorf("expected CIDR notation, such as 127.0.0.0/8: %w", err)
	}
	*l = append(*l, network)
	return nil
}
