package otelidem_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

func TestEachAttemptCreatesSpan(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		traceparents := make(chan string, 10)
		api := newAPIWithFaults(idemtest.Status(http.StatusTooManyRequests), idemtest.LoseReply())
		f := newFixture(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			traceparents <- r.Header.Get("Traceparent")
			api.ServeHTTP(w, r)
		}))
		ctx, parentSpan := f.tracerProvider.Tracer("shop").Start(t.Context(), "checkout")

		report := f.sendRequest(ctx, http.MethodPost, chargesURL)

		require.Len(t, f.spans.Ended(), 3)
		for i, expected := range []labels{
			{"idem.reason": "rate_limited", "idem.outcome": "not_applied", "error.type": "429", "http.response.status_code": "429", "network.protocol.version": "1.1"},
			{"idem.reason": "no_response", "idem.outcome": "unknown", "error.type": "_OTHER", "http.request.resend_count": "1"},
			{"idem.reason": "success", "idem.outcome": "applied", "http.request.resend_count": "2", "http.response.status_code": "201", "network.protocol.version": "1.1"},
		} {
			span := f.spans.Ended()[i]
			maps.Copy(expected, labels{"http.request.method": "POST", "url.full": chargesURL, "server.address": "api.example.com", "server.port": "443", "idem.key": report.Key})
			assert.Equal(t, expected, toLabels(span.Attributes()))
			assert.Equal(t, "POST", span.Name())
			assert.Equal(t, trace.SpanKindClient, span.SpanKind())
			assert.Equal(t, i < 2, span.Status().Code == codes.Error)
			assert.Equal(t, parentSpan.SpanContext(), span.Parent())
			assert.Contains(t, <-traceparents, span.SpanContext().SpanID().String())
		}
	})
}

type roundTripperFunc func(*http.Request) (*http.Response, error)

func (f roundTripperFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

func withTransportError(err error) idem.Option {
	return idem.WithBase(roundTripperFunc(func(*http.Request) (*http.Response, error) { return nil, err }))
}

func TestSpanRedactsSecrets(t *testing.T) {
	const rawURL = "https://secret:secret@api.example.com/a%2Fb?token=secret&secret&secret==&sig=secret=;b=secret#secret"
	f := newFixture(t, newAPIWithFaults(), idem.WithMaxAttempts(1), withTransportError(&url.Error{Op: "Get", URL: rawURL, Err: errors.New("secret")}))

	f.sendRequest(t.Context(), http.MethodGet, rawURL)

	require.Len(t, f.spans.Ended(), 1)
	span := f.spans.Ended()[0]
	assert.Equal(t, "https://REDACTED:REDACTED@api.example.com/a%2Fb?token=REDACTED&REDACTED&REDACTED&sig=REDACTED", toLabels(span.Attributes())["url.full"])
	assert.NotContains(t, fmt.Sprint(toLabels(span.Attributes()), span.Status(), span.Events()), "secret")
}

func TestUnknownMethod(t *testing.T) {
	f := newFixture(t, newAPIWithFaults())

	f.sendRequest(t.Context(), "PURGE", chargesURL)

	span := f.spans.Ended()[0]
	assert.Equal(t, "HTTP", span.Name())
	assert.Subset(t, toLabels(span.Attributes()), labels{"http.request.method": "_OTHER", "http.request.method_original": "PURGE"})
	assert.Equal(t, map[string]int{"_OTHER": 1}, f.countByLabel("http.client.request.duration", "http.request.method"))
}

func TestKnownMethodsVariableReplacesDefaults(t *testing.T) {
	for _, c := range []struct{ variable, method, expected string }{
		{"PURGE, POST", "PURGE", "PURGE"},
		{"PURGE, POST", "POST", "POST"},
		{"PURGE, POST", "GET", "_OTHER"},
		{"purge", "PURGE", "_OTHER"},
		{"", "GET", "GET"},
		{" ", "GET", "GET"},
	} {
		t.Run(c.variable+"/"+c.method, func(t *testing.T) {
			t.Setenv("OTEL_INSTRUMENTATION_HTTP_KNOWN_METHODS", c.variable)
			f := newFixture(t, newAPIWithFaults())

			f.sendRequest(t.Context(), c.method, chargesURL)

			assert.Equal(t, c.expected, toLabels(f.spans.Ended()[0].Attributes())["http.request.method"])
			for _, instrument := range []string{"http.client.request.duration", "idem.client.attempts", "idem.client.call.duration"} {
				assert.Equal(t, map[string]int{c.expected: 1}, f.countByLabel(instrument, "http.request.method"), instrument)
			}
		})
	}
}

func TestEmptyMethodIsReportedAsGET(t *testing.T) {
	t.Setenv("OTEL_INSTRUMENTATION_HTTP_KNOWN_METHODS", "POST")
	f := newFixture(t, newAPIWithFaults())

	resp, err := f.client.Do(&http.Request{URL: &url.URL{Scheme: "https", Host: "api.example.com"}})

	require.NoError(t, err)
	defer resp.Body.Close()
	assert.Equal(t, "GET", toLabels(f.spans.Ended()[0].Attributes())["http.request.method_original"])
}

func TestServerAttributesMatchHostHeader(t *testing.T) {
	for host, expected := range map[string]labels{
		"":                    {"server.address": "api.example.com", "server.port": "8443"},
		"Tenant.example":      {"server.address": "tenant.example", "server.port": "443"},
		"tenant.example:9000": {"server.address": "tenant.example", "server.port": "9000"},
		"[::1]:9000":          {"server.address": "::1", "server.port": "9000"},
	} {
		t.Run(host, func(t *testing.T) {
			f := newFixture(t, newAPIWithFaults())
			req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "https://api.example.com:8443/", nil)
			require.NoError(t, err)
			req.Host = host

			resp, err := f.client.Do(req)

			require.NoError(t, err)
			resp.Body.Close()
			assert.Subset(t, toLabels(f.spans.Ended()[0].Attributes()), expected)
			assert.Subset(t, f.collectDataPoints("http.client.request.duration")[0].labels, expected)
			for _, instrument := range []string{"idem.client.attempts", "idem.client.call.duration"} {
				assert.Equal(t, map[string]int{"api.example.com": 1}, f.countByLabel(instrument, "server.address"), instrument)
			}
		})
	}
}

func TestErrorTypes(t *testing.T) {
	untrustedServer, refuseConnections := httptest.NewTLSServer(newAPIWithFaults()), idemtest.Always(idemtest.Refuse())
	defer untrustedServer.Close()
	for expected, base := range map[string]idem.Option{
		"tls":     idem.WithBase(&http.Transport{}),
		"connect": idem.WithBase(refuseConnections.Transport(&http.Transport{})),
		"dns":     withTransportError(&net.OpError{Op: "dial", Err: &net.DNSError{IsNotFound: true}}),
		"_OTHER":  withTransportError(errors.New("request 1234 failed")),
	} {
		f := newFixture(t, newAPIWithFaults(), idem.WithMaxAttempts(1), base)

		f.sendRequest(t.Context(), http.MethodGet, untrustedServer.URL)

		assert.Equal(t, expected, toLabels(f.spans.Ended()[0].Attributes())["error.type"])
		assert.Equal(t, map[string]int{expected: 1}, f.countByLabel("idem.client.call.duration", "error.type"))
	}
}

func TestTimeoutIsErrorAndCancellationIsNot(t *testing.T) {
	for name, c := range map[string]struct {
		configure func(context.Context, *http.Client, context.CancelCauseFunc) context.Context
		expected  string
	}{
		"attempt timeout": {func(ctx context.Context, _ *http.Client, _ context.CancelCauseFunc) context.Context {
			return idem.NewContext(ctx, idem.WithAttemptTimeout(time.Second))
		}, "timeout"},
		"client timeout": {func(ctx context.Context, client *http.Client, _ context.CancelCauseFunc) context.Context {
			client.Timeout = time.Second
			return ctx
		}, "timeout"},
		"canceled": {func(ctx context.Context, _ *http.Client, cancel context.CancelCauseFunc) context.Context {
			time.AfterFunc(time.Second, func() { cancel(errors.New("canceled by the user")) })
			return ctx
		}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := newFixture(t, newAPIWithFaults(idemtest.Stall(time.Hour)), idem.WithMaxAttempts(1))
				ctx, cancel := context.WithCancelCause(t.Context())
				defer cancel(nil)

				f.sendRequest(c.configure(ctx, f.client, cancel), http.MethodPost, chargesURL)

				assert.Equal(t, c.expected != "", f.spans.Ended()[0].Status().Code == codes.Error)
				assert.Equal(t, map[string]int{c.expected: 1}, f.countByLabel("http.client.request.duration", "error.type"))
				assert.Equal(t, map[string]int{c.expected: 1}, f.countByLabel("idem.client.call.duration", "error.type"))
			})
		})
	}
}

func TestHedgedAndResumedReadEndsEverySpan(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		faults := idemtest.Script(idemtest.Stall(time.Hour), idemtest.CutBody(3))
		f := newFixture(t, faults.Handler(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			fmt.Fprint(w, "report body")
		})), idem.WithHedging(time.Second))

		f.sendRequest(t.Context(), http.MethodGet, chargesURL)

		assert.Len(t, f.spans.Started(), 3)
		assert.Len(t, f.spans.Ended(), 3)
		assert.Equal(t, map[string]int{"outrun": 1, "success": 2}, f.countByLabel("idem.client.attempts", "idem.reason"))
		assert.Equal(t, map[string]int{"": 3}, f.countByLabel("http.client.request.duration", "error.type"))
	})
}
