package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"time"

	"github.com/schollz/progressbar/v3"

	"github.com/idemhttp/idem"
)

const (
	batchCount   = 500
	rowsPerBatch = 10
)

// readBatch simulates reading the source file. Batch n (1-based) must be identical in every run of
// a load, because the service rejects a known idempotency key with a different body.
func readBatch(n int) []row {
	rows := make([]row, rowsPerBatch)
	for i := range rows {
		line := (n-1)*rowsPerBatch + i
		rows[i] = row{SKU: fmt.Sprintf("sku-%05d", line), Cents: 100 + line%900}
	}
	return rows
}

// loadBatches sends every batch and then requests the swap. After a crash, call it again with the
// same loadID: the operation names derive the same keys, so completed requests are replayed.
func loadBatches(ctx context.Context, serviceURL, loadID string, progressOutput io.Writer) error {
	client := idem.NewClient(idem.KeysHonoredBy(serviceURL))
	loadCtx := idem.NewContext(ctx, idem.WithOperation("load", loadID))
	url := serviceURL + "/loads/" + loadID

	bar := progressbar.NewOptions(batchCount, progressbar.OptionSetWriter(progressOutput), progressbar.OptionShowCount(),
		progressbar.OptionThrottle(50*time.Millisecond))
	replayedCount := 0
	for n := 1; n <= batchCount; n++ {
		batchNumber := strconv.Itoa(n)
		batchCtx := idem.NewContext(loadCtx, idem.WithOperation("batch", batchNumber))
		report, err := postJSON(batchCtx, client, url+"/batches/"+batchNumber, readBatch(n))
		if err != nil {
			return fmt.Errorf("batch %d: %w", n, err)
		}
		if report.Replayed {
			replayedCount++
		}
		_ = bar.Add(1) // a progress output error does not abort the load
	}
	fmt.Fprintf(progressOutput, "\n%d batches were replayed, %d are new\n", replayedCount, batchCount-replayedCount)

	swapCtx := idem.NewContext(loadCtx, idem.WithOperation("swap"))
	_, err := postJSON(swapCtx, client, url+"/swap", manifest{Rows: batchCount * rowsPerBatch})
	return err
}

func postJSON[T []row | manifest](ctx context.Context, client *http.Client, url string, value T) (idem.Report, error) {
	body, err := json.Marshal(value)
	if err != nil {
		return idem.Report{}, err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url, bytes.NewReader(body))
	if err != nil {
		return idem.Report{}, err
	}
	resp, err := client.Do(req)
	if err == nil {
		defer resp.Body.Close()
		if resp.StatusCode != http.StatusNoContent {
			errorBody, _ := io.ReadAll(io.LimitReader(resp.Body, 1024)) // on a read error, the status alone is reported
			err = fmt.Errorf("%s returned %s: %q", url, resp.Status, errorBody)
		}
	}
	return idem.Inspect(resp, err), err
}
