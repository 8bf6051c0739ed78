//go:build linux

package proxies

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/idemhttp/idem"
)

// Each writeKind takes a different code path in net/http.
type writeKind struct{ keyed, hasBody bool }

var writeKinds = []writeKind{{true, true}, {false, true}, {true, false}, {false, false}}

func (k writeKind) String() string { return fmt.Sprintf("keyed=%t,body=%t", k.keyed, k.hasBody) }

// A write is one operation and the result that the client reported.
type write struct {
	writeKind
	operation string
	fault     faultMode

	report  idem.Report
	resp    *http.Response // its body is closed; nil if there was no response
	receipt string
	err     error
}

func (w *write) body() string {
	if !w.hasBody {
		return ""
	}
	return "pay for " + w.operation
}

func (w *write) send(ctx context.Context, client *http.Client, p *proxy) {
	path := "/unkeyed"
	if w.keyed {
		path = "/keyed"
	}
	url := fmt.Sprintf("%s?operation=%s&fault=%s", p.buildURL(path), w.operation, w.fault)
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url, strings.NewReader(w.body()))
	if err != nil {
		panic(err)
	}
	w.resp, w.err = client.Do(req)
	if w.err == nil {
		defer w.resp.Body.Close()
		var receipt []byte
		receipt, w.err = io.ReadAll(w.resp.Body)
		w.receipt = string(receipt)
	}
	w.report = idem.Inspect(w.resp, w.err)
}

// summarizeReport returns r with only Key, Attempts, Outcome and Replayed set.
func summarizeReport(r idem.Report) idem.Report {
	return idem.Report{Key: r.Key, Attempts: r.Attempts, Outcome: r.Outcome, Replayed: r.Replayed}
}
