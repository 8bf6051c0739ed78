package classify

import (
	"cmp"
	"net/http"
	"slices"
	"strings"
	"time"
)

// A quota is one rate limit that a response reports. Servers report them on every response.
type quota struct {
	// remaining, limit and cost are negative if the response does not state them. cost is that of the request.
	remaining, limit, cost float64
	untilReset             time.Duration
}

// quotaHeaders lists each vendor's headers for the remaining amount, the limit and the reset time.
var quotaHeaders = [...][3]string{
	{"Ratelimit-Remaining", "Ratelimit-Limit", "Ratelimit-Reset"},
	{"X-Ratelimit-Remaining", "X-Ratelimit-Limit", "X-Ratelimit-Reset"},
	{"X-Rate-Limit-Remaining", "X-Rate-Limit-Limit", "X-Rate-Limit-Reset"},
	{"X-Ratelimit-Remaining-Requests", "X-Ratelimit-Limit-Requests", "X-Ratelimit-Reset-Requests"},
	{"X-Ratelimit-Remaining-Tokens", "X-Ratelimit-Limit-Tokens", "X-Ratelimit-Reset-Tokens"},
	{"X-Ratelimit-Remaining-Project-Tokens", "X-Ratelimit-Limit-Project-Tokens", "X-Ratelimit-Reset-Project-Tokens"},
	{"Anthropic-Ratelimit-Requests-Remaining", "Anthropic-Ratelimit-Requests-Limit", "Anthropic-Ratelimit-Requests-Reset"},
	{"Anthropic-Ratelimit-Tokens-Remaining", "Anthropic-Ratelimit-Tokens-Limit", "Anthropic-Ratelimit-Tokens-Reset"},
	{"Anthropic-Ratelimit-Input-Tokens-Remaining", "Anthropic-Ratelimit-Input-Tokens-Limit", "Anthropic-Ratelimit-Input-Tokens-Reset"},
	{"Anthropic-Ratelimit-Output-Tokens-Remaining", "Anthropic-Ratelimit-Output-Tokens-Limit", "Anthropic-Ratelimit-Output-Tokens-Reset"},
}

// parseQuotas returns the quotas in h that have a valid reset time.
func parseQuotas(h http.Header, now time.Time) (quotas []quota) {
	add := func(remaining, limit, cost, reset string) {
		if untilReset, ok := parseReset(reset, now); ok {
			quotas = append(quotas, quota{parseAmount(remaining), parseAmount(limit), parseAmount(cost), untilReset})
		}
	}
	for _, names := range quotaHeaders {
		add(getHeader(h, names[0]), getHeader(h, names[1]), "", getHeader(h, names[2]))
	}

	// The IETF draft's field has had three forms: "limit=9, remaining=0, reset=5" for the
	// whole field, then `"name";r=0;t=5` and "name;a=0;w=5;c=2" for each policy.
	var remaining, limit, reset string
	for _, item := range splitUnquoted(strings.Join(h["Ratelimit"], ","), ',') {
		params := map[string]string{}
		for _, param := range splitUnquoted(item, ';') {
			name, value, _ := strings.Cut(param, "=")
			params[strings.ToLower(strings.TrimSpace(name))] = strings.TrimSpace(value)
		}
		remaining, limit, reset = cmp.Or(params["remaining"], remaining), cmp.Or(params["limit"], limit), cmp.Or(params["reset"], reset)
		if available := cmp.Or(params["a"], params["r"]); available != "" {
			add(available, "", params["c"], cmp.Or(params["w"], params["t"]))
		}
	}
	add(remaining, limit, "", reset)
	return quotas
}

func parseAmount(text string) float64 {
	if n, ok := parseNumber(text); ok {
		return n
	}
	return -1
}

// untilSpentQuotasReset returns the longest wait for a quota that cannot cover the request. On a rate
// limit, that includes one whose remaining amount is not stated.
func untilSpentQuotasReset(quotas []quota, isRateLimited bool) (wait time.Duration, found bool) {
	for _, q := range quotas {
		if q.remaining == 0 || isRateLimited && (q.remaining < 0 || q.remaining < q.cost) {
			wait, found = max(wait, q.untilReset), true
		}
	}
	return wait, found
}

// maxInferredWait limits a wait for a quota that may not be the one which rejected the request.
const maxInferredWait = time.Minute

// untilLowestQuotaResets returns the wait for the quota that is most nearly spent, which a large
// request may exceed. Quotas without a stated limit compare by their remaining amount.
func untilLowestQuotaResets(quotas []quota) (time.Duration, bool) {
	if len(quotas) == 0 {
		return 0, false
	}
	lowest := slices.MinFunc(quotas, func(a, b quota) int {
		return cmp.Or(cmp.Compare(a.remainingFraction(), b.remainingFraction()), cmp.Compare(a.remaining, b.remaining))
	})
	return min(lowest.untilReset, maxInferredWait), true
}

func (q quota) remainingFraction() float64 { return q.remaining / max(q.limit, q.remaining) }
