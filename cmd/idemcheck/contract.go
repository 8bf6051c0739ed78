package main

import (
	"fmt"
	"go/format"
	"path"
	"strings"
	"time"

	"github.com/idemhttp/idem/internal/probe"
	"github.com/idemhttp/idem/keys"
)

// fallbackRetention is printed if the API sends no Idempotency-Retention header. It is long enough for
// the retries of one call. keys.DefaultRetention would allow a rerun after many APIs have expired the
// key.
const fallbackRetention = 5 * time.Minute

// generateContractSource returns Go statements that create a client whose contract covers only the
// endpoint in plan. retention is 0 if it is unknown.
func generateContractSource(plan probe.Plan, retention time.Duration) string {
	api, ok := buildExactAPI(plan)
	if !ok {
		return "// No contract can match exactly this host and path: write a keys.API that covers them.\n"
	}

	var src strings.Builder
	if plan.URL.RawQuery != "" {
		src.WriteString("// This covers the path with any query. Only one query was checked.\n")
	}
	src.WriteString("client := idem.NewClient(keys.Custom(keys.API{\n")
	fmt.Fprintf(&src, "Hosts: %#v,\nMethods: %#v,\nPaths: %#v,\n", api.Hosts, api.Methods, api.Paths)
	if !strings.EqualFold(plan.KeyHeader, keys.DefaultHeader) {
		fmt.Fprintf(&src, "Header: %q,\n", plan.KeyHeader)
	}
	if plan.QuoteKey {
		src.WriteString("Quoted: true,\n")
	}
	if retention > 0 {
		fmt.Fprintf(&src, "Retention: %s, // as the API publishes it\n", formatDurationSource(retention))
	} else {
		fmt.Fprintf(&src, "Retention: %s, // not published: raise it to the value in the API's documentation\n", formatDurationSource(fallbackRetention))
	}
	src.WriteString("}))\n")

	formatted, _ := format.Source([]byte(src.String())) // cannot fail: every interpolated string is quoted
	return string(formatted)
}

// buildExactAPI returns a keys.API that covers only the endpoint in plan. It returns false if the URL
// contains characters that a contract rejects or interprets as a wildcard.
func buildExactAPI(plan probe.Plan) (keys.API, bool) {
	u := plan.URL
	// path.Clean removes a trailing slash, which would match the entire subtree.
	exactPath := path.Clean("/" + u.EscapedPath())
	if exactPath == "/" {
		exactPath = "/."
	}
	api := keys.API{Hosts: []string{u.Scheme + "://" + u.Host}, Methods: []string{plan.Method}, Paths: []string{exactPath}}
	matchesOtherURLs := strings.Contains(u.Host+u.Path, "*") || strings.HasSuffix(strings.ToUpper(exactPath), "%2F")
	return api, !matchesOtherURLs && keys.Custom(api).Lookup(plan.Method, u) != nil
}

func formatDurationSource(d time.Duration) string {
	switch {
	case d%time.Hour == 0:
		return fmt.Sprintf("%d * time.Hour", d/time.Hour)
	case d%time.Minute == 0:
		return fmt.Sprintf("%d * time.Minute", d/time.Minute)
	}
	return fmt.Sprintf("%d * time.Second", d/time.Second)
}
