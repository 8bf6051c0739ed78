package main

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/idemhttp/idem/dedupe"
)

type backlogView struct {
	Queue           string  `json:"queue"`
	PendingCount    int64   `json:"pending"`
	DeadLetterCount int64   `json:"dead"`
	AgeSeconds      float64 `json:"age_seconds"`
	LagSeconds      float64 `json:"lag_seconds"`
	HasRelay        bool    `json:"has_relay"`
}

func (inv *invocation) showBacklog(ctx context.Context) error {
	backlogs, err := inv.store.QueueBacklogs(ctx)
	if err != nil {
		return err
	}
	var views []backlogView
	rows := [][]string{{"QUEUE", "PENDING", "DEAD", "AGE", "LAG", "RELAY"}}
	for _, backlog := range backlogs {
		views = append(views, backlogView{backlog.Queue, backlog.Calls, backlog.Undelivered, backlog.Age.Seconds(), backlog.Lag.Seconds(), backlog.HasRelay})
		relayStatus := "NONE"
		if backlog.HasRelay {
			relayStatus = "running"
		}
		rows = append(rows, []string{
			formatQueue(backlog.Queue), strconv.FormatInt(backlog.Calls, 10), strconv.FormatInt(backlog.Undelivered, 10),
			backlog.Age.Round(time.Second).String(), backlog.Lag.Round(time.Second).String(), relayStatus,
		})
	}
	return inv.printResult(views, rows)
}

func formatQueue(name string) string { return cmp.Or(name, "(default)") }

// A messageView is the header and body of a call or a response, redacted unless -reveal is set.
type messageView struct {
	Header   http.Header `json:"header,omitempty"`
	BodySize int         `json:"body_size"`
	Body     []byte      `json:"body,omitempty"`
}

func (inv *invocation) newMessageView(header http.Header, body []byte) messageView {
	if inv.revealsSecrets {
		return messageView{header, len(body), body}
	}
	return messageView{Header: redactHeader(header), BodySize: len(body)}
}

func (v messageView) formatRows() (rows [][]string) {
	for _, name := range slices.Sorted(maps.Keys(v.Header)) {
		rows = append(rows, []string{"Header", name + ": " + strings.Join(v.Header[name], ", ")})
	}
	return append(rows, []string{"Body", cmp.Or(string(v.Body), fmt.Sprintf("(%d bytes)", v.BodySize))})
}

type callView struct {
	ID             string            `json:"id"`
	Status         dedupe.CallStatus `json:"status"`
	Queue          string            `json:"queue"`
	Method         string            `json:"method"`
	URL            string            `json:"url,omitempty"`
	Topic          string            `json:"topic,omitempty"`
	OrderingKey    string            `json:"ordering_key,omitempty"`
	OnAnswer       string            `json:"on_answer,omitempty"`
	Enqueued       time.Time         `json:"enqueued"`
	NextAttempt    time.Time         `json:"next_attempt,omitzero"`
	AttemptCount   int               `json:"attempts"`
	LastError      string            `json:"last_error,omitempty"`
	MayHaveApplied bool              `json:"may_have_applied"`
	IsExpired      bool              `json:"expired"`
	State          []byte            `json:"state,omitempty"`
	messageView
}

func (inv *invocation) newCallView(call dedupe.OutboxCall) callView {
	view := callView{
		ID: call.ID, Status: call.Status, Queue: call.Queue, Method: call.Method, URL: call.URL, Topic: call.Topic,
		OrderingKey: call.OrderingKey, OnAnswer: call.OnAnswer, Enqueued: call.Enqueued.UTC(), NextAttempt: call.NextAttempt.UTC(),
		AttemptCount: call.Attempts, LastError: call.LastError, MayHaveApplied: call.MayHaveApplied, IsExpired: call.Expired,
		State: call.State, messageView: inv.newMessageView(call.Header, call.Body),
	}
	if !inv.revealsSecrets {
		view.URL, view.LastError, view.State = redactURL(call.URL), redactURLs(call.LastError), nil
	}
	return view
}

func (v callView) formatDestination() string {
	if v.Topic != "" {
		return "topic:" + v.Topic
	}
	return v.Method + " " + v.URL
}

func (v callView) formatStatus() string {
	switch {
	case v.Status == dedupe.CallDead && v.IsExpired:
		return "dead (expired)"
	case v.Status == dedupe.CallPending && v.NextAttempt.IsZero():
		return "pending (blocked)"
	}
	return string(v.Status)
}

func (v callView) formatApplied() string {
	if v.MayHaveApplied {
		return "maybe"
	}
	return "no"
}

func (inv *invocation) listCalls(ctx context.Context) error {
	var views []callView
	rows := [][]string{{"ID", "STATUS", "QUEUE", "DESTINATION", "ENQUEUED", "ATTEMPTS", "APPLIED", "LAST ERROR"}}
	for call, err := range inv.store.Calls(ctx, inv.filter) {
		if err != nil {
			return err
		}
		if inv.limit > 0 && uint(len(views)) == inv.limit {
			fmt.Fprintf(inv.stderr, "More than %d calls match. Pass -limit 0 to list all.\n", inv.limit)
			break
		}
		view := inv.newCallView(call)
		views = append(views, view)
		rows = append(rows, []string{
			view.ID, view.formatStatus(), formatQueue(view.Queue), view.formatDestination(), formatTime(view.Enqueued),
			strconv.Itoa(view.AttemptCount), view.formatApplied(), cmp.Or(view.LastError, "-"),
		})
	}
	return inv.printResult(views, rows)
}

func (inv *invocation) showCall(ctx context.Context) error {
	call, err := inv.store.LookupCall(ctx, inv.args[0])
	if err != nil {
		return err
	}
	view := inv.newCallView(call)
	rows := append([][]string{
		{"ID", view.ID},
		{"Status", view.formatStatus()},
		{"Queue", formatQueue(view.Queue)},
		{"Destination", view.formatDestination()},
		{"Ordering key", view.OrderingKey},
		{"Answer function", view.OnAnswer},
		{"Enqueued", formatTime(view.Enqueued)},
		{"Next attempt", formatTime(view.NextAttempt)},
		{"Attempts", strconv.Itoa(view.AttemptCount)},
		{"Applied", view.formatApplied()},
		{"Last error", view.LastError},
		{"State", string(view.State)},
	}, view.formatRows()...)
	return inv.printResult(view, slices.DeleteFunc(rows, func(row []string) bool { return row[1] == "" }))
}

type keyView struct {
	State  dedupe.State `json:"state"`
	Status int          `json:"status,omitzero"`
	messageView
}

func (inv *invocation) lookupKey(ctx context.Context) error {
	result, err := inv.store.Lookup(ctx, inv.args[0], inv.args[1])
	if err != nil {
		return err
	}
	return inv.printKey(result)
}

func (inv *invocation) settleKey(ctx context.Context) error {
	result, err := inv.store.SettleSince(ctx, inv.args[0], inv.args[1], inv.firstSent)
	if err != nil {
		return err
	}
	return inv.printKey(result)
}

func (inv *invocation) printKey(result dedupe.Result) error {
	view := keyView{result.State, result.Status, inv.newMessageView(result.Header, result.Body)}
	rows := [][]string{{"State", string(view.State)}}
	if view.Status != 0 {
		rows = append(append(rows, []string{"Status", strconv.Itoa(view.Status)}), view.formatRows()...)
	}
	return inv.printResult(view, rows)
}
