package keys

import (
	"cmp"
	"math"
	"slices"
)

// compareRules sorts the more specific rule first, in the order that [Join] documents.
func compareRules(a, b rule) int {
	return cmp.Or(
		compareTrueFirst(!a.scope.wildcard, !b.scope.wildcard),
		cmp.Compare(len(b.scope.host), len(a.scope.host)),
		compareTrueFirst(a.scope.hasCustomPort(), b.scope.hasCustomPort()),
		comparePaths(intersectPaths(a.scope.path, a.path), intersectPaths(b.scope.path, b.path)),
		compareTrueFirst(a.scope.port != "", b.scope.port != ""),
		compareTrueFirst(a.scope.scheme != "", b.scope.scheme != ""),
		cmp.Compare(a.countMethods(), b.countMethods()),
	)
}

func comparePaths(a, b pathPattern) int {
	return cmp.Or(
		cmp.Compare(len(b.segments), len(a.segments)),
		cmp.Compare(b.countLiterals(), a.countLiterals()),
		compareTrueFirst(!a.subtree, !b.subtree),
		compareTrueFirst(!a.includesRoot, !b.includesRoot),
	)
}

func compareTrueFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}

// intersectPaths returns the pattern for the paths that match both the path of a base URL
// and an entry of API.Paths. The result is unspecified if no path does.
func intersectPaths(base, entry pathPattern) pathPattern {
	longer, shorter := entry, base
	if len(base.segments) > len(entry.segments) {
		longer, shorter = base, entry
	}
	longer.segments = slices.Clone(longer.segments)
	for i, segment := range shorter.segments {
		if segment != "*" {
			longer.segments[i] = segment
		}
	}
	return longer
}

func (p pathPattern) countLiterals() (count int) {
	for _, segment := range p.segments {
		if segment != "*" {
			count++
		}
	}
	return count
}

// countMethods returns math.MaxInt for a rule that covers every method.
func (r *rule) countMethods() int { return cmp.Or(len(r.api.Methods), math.MaxInt) }

// hasCustomPort excludes 80 and 443, which a base URL implies by its scheme.
func (s *scope) hasCustomPort() bool { return s.port != "" && s.port != "80" && s.port != "443" }
