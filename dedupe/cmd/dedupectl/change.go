package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/idemhttp/idem/dedupe"
)

// A selectedCall is a call as it was when the operator was asked to confirm its change.
type selectedCall struct {
	id           string
	isDeadLetter bool
	isBlocked    bool // by an earlier call with its ordering key
}

type changeView struct {
	ID     string `json:"id"`
	Result string `json:"result"`
	Error  string `json:"error,omitempty"`
}

// A changeFunc changes one call, and returns the value for [changeView.Result] if it succeeds.
type changeFunc func(selectedCall) (result string, err error)

func (inv *invocation) retryCalls(ctx context.Context) error {
	calls, err := inv.selectCalls(ctx)
	if err != nil {
		return err
	}
	return inv.changeCalls(ctx, calls, func(call selectedCall) (string, error) {
		if inv.isReceiverAsked && call.isDeadLetter {
			return "requeued", inv.store.Requeue(ctx, call.id, dedupe.ReceiverAsked)
		}
		return "requeued", inv.store.Requeue(ctx, call.id)
	})
}

func (inv *invocation) cancelCalls(ctx context.Context) error  { return inv.deleteCalls(ctx, false) }
func (inv *invocation) discardCalls(ctx context.Context) error { return inv.deleteCalls(ctx, true) }

func (inv *invocation) deleteCalls(ctx context.Context, deletesAnyDeadLetter bool) error {
	calls, err := inv.selectCalls(ctx)
	if err != nil {
		return err
	}
	// Deleting the oldest first would unblock the next call with its ordering key, which a relay would send.
	slices.Reverse(calls)
	// IDs can be given in any order, so the blocked calls also move to the front.
	calls = slices.Concat(
		slices.DeleteFunc(slices.Clone(calls), func(call selectedCall) bool { return !call.isBlocked }),
		slices.DeleteFunc(calls, func(call selectedCall) bool { return call.isBlocked }))
	return inv.changeCalls(ctx, calls, func(call selectedCall) (string, error) {
		err := inv.store.Cancel(ctx, call.id)
		if errors.Is(err, dedupe.ErrMayHaveApplied) && deletesAnyDeadLetter && call.isDeadLetter {
			return "discarded, may have been applied", inv.store.Discard(ctx, call.id)
		}
		return "canceled", err
	})
}

// selectCalls returns the calls that the IDs or filters name. Unless that is a single ID, it asks for confirmation.
func (inv *invocation) selectCalls(ctx context.Context) ([]selectedCall, error) {
	var calls []selectedCall
	var deadLetterCount, mayHaveAppliedCount int
	addCall := func(call dedupe.OutboxCall) {
		calls = append(calls, selectedCall{call.ID, call.Status == dedupe.CallDead, call.Status == dedupe.CallPending && call.NextAttempt.IsZero()})
		if call.Status == dedupe.CallDead {
			deadLetterCount++
		}
		if call.MayHaveApplied {
			mayHaveAppliedCount++
		}
	}
	for _, id := range inv.args {
		call, err := inv.store.LookupCall(ctx, id)
		if err != nil {
			return nil, fmt.Errorf("nothing was changed: %w", err)
		}
		if !slices.ContainsFunc(calls, func(selected selectedCall) bool { return selected.id == call.ID }) {
			addCall(call)
		}
	}
	if len(inv.args) == 0 {
		for call, err := range inv.store.Calls(ctx, inv.filter) {
			if err != nil {
				return nil, err
			}
			addCall(call)
		}
	}
	if len(inv.args) == 1 || len(calls) == 0 {
		return calls, nil
	}
	return calls, inv.confirmChange(ctx, fmt.Sprintf("Run %s on %d call(s) (%d pending, %d dead; %d may have been applied)?",
		inv.commandName, len(calls), len(calls)-deadLetterCount, deadLetterCount, mayHaveAppliedCount))
}

// confirmChange returns nil if -yes is set, or if the reply to prompt is "y" or "yes".
func (inv *invocation) confirmChange(ctx context.Context, prompt string) error {
	if inv.skipsConfirmation {
		return nil
	}
	fmt.Fprint(inv.stderr, prompt, " [y/N] ")
	replies := make(chan string, 1)
	go func() { // a read of stdin cannot be canceled
		reply, _ := bufio.NewReader(inv.stdin).ReadString('\n')
		replies <- strings.ToLower(strings.TrimSpace(reply))
	}()
	select {
	case reply := <-replies:
		if reply == "y" || reply == "yes" {
			return nil
		}
	case <-ctx.Done():
	}
	return errors.New("not confirmed, so nothing was changed: reply y, or pass -yes")
}

// changeCalls applies change to each call, prints the results, and fails unless all succeeded.
func (inv *invocation) changeCalls(ctx context.Context, calls []selectedCall, change changeFunc) error {
	var views []changeView
	var successCount int
	rows := [][]string{{"ID", "RESULT"}}
	for _, call := range calls {
		if ctx.Err() != nil {
			break
		}
		result, err := change(call)
		view := changeView{ID: call.id, Result: result}
		switch {
		case err == nil:
			successCount++
		case errors.Is(err, dedupe.ErrMayHaveApplied):
			view.Result, view.Error = "not canceled", "it may have been applied, and is a dead letter"
		case errors.Is(err, dedupe.ErrExpired):
			view.Result, view.Error = "expired", "check with the receiver, and if it was not applied pass -receiver-asked"
		default:
			view.Result, view.Error = "failed", redactURLs(err.Error())
		}
		views = append(views, view)
		rows = append(rows, []string{view.ID, strings.TrimSuffix(view.Result+": "+view.Error, ": ")})
	}
	if err := inv.printResult(views, rows); err != nil {
		return err
	}
	if successCount < len(calls) {
		return fmt.Errorf("%s succeeded for %d of %d calls", inv.commandName, successCount, len(calls))
	}
	return nil
}

func (inv *invocation) resolveCall(ctx context.Context) error {
	status, err := strconv.Atoi(strings.TrimSpace(inv.args[1]))
	if err != nil {
		return errors.New("STATUS must be an HTTP status code, such as 201")
	}
	response := dedupe.Answer{Status: status}
	if len(inv.args) > 2 {
		response.Body = []byte(inv.args[2])
	}
	return inv.changeCalls(ctx, []selectedCall{{id: inv.args[0]}}, func(call selectedCall) (string, error) {
		return "resolved", inv.store.Resolve(ctx, call.id, response)
	})
}

func (inv *invocation) eraseCaller(ctx context.Context) error {
	scope := inv.args[0]
	if err := inv.confirmChange(ctx, fmt.Sprintf("Erase the stored responses and dead letters of %q?", scope)); err != nil {
		return err
	}
	erasedCount, eraseErr := inv.store.Erase(ctx, scope)
	err := inv.printResult(map[string]int64{"erased_keys": erasedCount}, [][]string{{"Erased keys", strconv.FormatInt(erasedCount, 10)}})
	return errors.Join(eraseErr, err)
}
