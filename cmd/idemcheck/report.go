package main

import (
	"encoding/json"
	"fmt"
	"strings"
	"text/tabwriter"

	"github.com/idemhttp/idem/internal/probe"
)

// A report is the command's output, formatted as a table or as JSON.
type report struct {
	Method    string        `json:"method"`
	URL       string        `json:"url"`
	Verdict   string        `json:"verdict"`
	Diagnosis string        `json:"diagnosis,omitempty"`
	Requests  int           `json:"requests"`
	Checks    []checkResult `json:"checks"`
	Contract  string        `json:"contract,omitempty"`

	verdictText string // Verdict as printed below the table
	exitCode    int
}

type checkResult struct {
	Name        string `json:"name"`
	Description string `json:"claim"`
	Result      string `json:"result"`
	Detail      string `json:"detail"`
}

func newReport(plan probe.Plan, probeReport probe.Report) report {
	r := report{Method: plan.Method, URL: redactURL(plan.URL), Requests: probeReport.RequestCount}
	for _, f := range probeReport.Findings {
		r.Checks = append(r.Checks, checkResult{f.Check, f.Description, f.Verdict.String(), f.Detail})
	}
	// Scripts compare the JSON values of Verdict, so their spelling must not change.
	switch probeReport.Verdict() {
	case probe.Pass:
		r.Verdict, r.verdictText, r.exitCode = "honoured", "honored", exitHonored
		r.Contract = generateContractSource(plan, probeReport.Retention)
	case probe.Fail:
		r.Verdict, r.verdictText, r.exitCode = "not honoured", "not honored", exitNotHonored
		r.Diagnosis = string(probeReport.Diagnosis())
	default:
		r.Verdict, r.verdictText, r.exitCode = "inconclusive", "inconclusive", exitInconclusive
	}
	return r
}

func (r report) formatTable() string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\nCHECK\tRESULT\tDETAIL")
	for _, c := range r.Checks {
		fmt.Fprintf(table, "%s\t%s\t%s\n", c.Description, c.Result, c.Detail)
	}
	table.Flush()

	verdict := r.verdictText
	if r.Diagnosis != "" {
		verdict += ": the API " + r.Diagnosis
	}
	fmt.Fprintf(&text, "\nVerdict: %s. Requests sent: %d.\n", verdict, r.Requests)
	if r.Contract != "" {
		fmt.Fprintf(&text, "\n%s", r.Contract)
	}
	return text.String()
}

func (r report) formatJSON() string {
	text, _ := json.MarshalIndent(r, "", "  ") // cannot fail: r contains only strings and integers
	return string(text) + "\n"
}
