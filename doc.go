// Package idem is an HTTP client that retries without doing anything twice.
//
// After a timeout a client cannot know whether the work happened. idem gives each
// operation one idempotency key, sends it on every attempt, and resends a write
// only when that cannot apply it twice.
//
//	client := idem.NewClient(idem.KeysHonoredBy("api.example.com"))
//	resp, err := client.Post("https://api.example.com/charges", "application/json", body)
//
// The result is an ordinary *http.Client, which can be http.DefaultClient. Options
// given to [NewClient] apply to all its calls, and those given to [NewContext] to
// the calls made with that context.
//
// # What is retried
//
// Network errors, timeouts, 408, 425, 429 and most 5xx are retried, with
// exponential backoff and jitter, and never sooner than the server asks. A write
// that may have been applied is resent only if it has a key, is a PUT or DELETE,
// or is marked [WithSafeToRepeat]. Request bodies are replayed, and a response
// body that fails midway is resumed.
//
// A call that gives up returns its last result: a response with a nil error, as
// net/http would, or an error that wraps its cause. [Inspect] then says whether
// the write was applied, was not, or may have been.
//
// A retry budget limits the retry rate in proportion to recent successes, and a circuit breaker keeps
// calls unsent while their route is unavailable, so that a fleet of clients cannot keep a server down.
//
// # Beyond one call
//
// A random key ends with its call. If a write may be made again, after a crash or
// by an SDK's own retry loop, name it with [WithOperation].
//
// # Options
//
// Most programs need only [NewClient], [KeysHonoredBy], [NewContext] and [Inspect]. The
// rest is there for when you need it:
//
//   - How long to try: [WithMaxAttempts], [WithMaxWait], [WithAttemptTimeout],
//     [WithIdleTimeout].
//   - What a call is: [WithOperation], [WithKey], [WithFirstRun], [WithFirstSent],
//     [WithReadOnly], [WithSafeToRepeat].
//   - In an SDK: [WithTokens], [WithRetryRule], [WithBeforeAttempt], [WithUploadProgress].
//   - Connections: [WithTransportConfig], [WithBase].
//   - In production: [WithLogger], [WithDone], [WithObserver], [WithTrace], [Snapshot],
//     [Validate], [WithReplicas], [WithFallbacks].
//   - Tuning: [WithBackoff], [WithSchedule], [WithDelay], [WithHedging], [WithBodyLimit],
//     [WithThrottleKey], [WithBudget], [WithoutBudget], [WithFailFast].
package idem
